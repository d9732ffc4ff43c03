// An image's pixels: a preview of all of it and, when the zoom exceeds that, tiles of the visible region.

import { fetchBlob } from "./api.js";
import { getSize, intersects } from "./geometry.js";

const TILE_SIZE = 1024; // As in rendering.py.
const MAX_CACHED_TILES = 64; // Of 4 MB each.
const MAX_TILE_REQUESTS = 2; // Leaves connections for saving, and spends none on regions that have been left.
const RETRY_MILLISECONDS = 5000;

const fetchBitmap = async (url) => createImageBitmap(await fetchBlob(url));

export class TiledImage {
  #url;
  #image;
  #preview;
  #tiles = new Map(); // By URL, the least recently drawn first. The value is null until the tile has loaded.
  #requestCount = 0;

  constructor(url, image, preview) {
    this.#url = url;
    this.#image = image;
    this.#preview = preview;
  }

  /** Load the preview of `image`, whose routes are below `url`. */
  static async load(url, image) {
    return new TiledImage(url, image, await fetchBitmap(`${url}/views/preview`));
  }

  /** Draw what has loaded on `context`, and request the missing tiles of `viewport`. Each one calls `onLoad`. */
  draw(context, viewport, onLoad) {
    const drawBitmap = (bitmap, region) => {
      // Rounded to device pixels, so that adjacent tiles leave no seam.
      const box = viewport.toScreen(region).map((value) => Math.round(value * devicePixelRatio) / devicePixelRatio);
      context.drawImage(bitmap, box[0], box[1], ...getSize(box));
    };
    const tiles = this.#listVisibleTiles(viewport).map(({ url, region }) => ({
      region,
      bitmap: this.#getTile(url, onLoad),
    }));
    if (!tiles.length || tiles.some(({ bitmap }) => !bitmap)) {
      drawBitmap(this.#preview, [0, 0, this.#image.width, this.#image.height]);
    }
    for (const { bitmap, region } of tiles) if (bitmap) drawBitmap(bitmap, region);
  }

  releaseTiles() {
    for (const bitmap of this.#tiles.values()) bitmap?.close();
    this.#tiles.clear();
  }

  #listVisibleTiles(viewport) {
    const { width, height } = this.#image;
    const requiredScale = Math.min(1, viewport.scale * devicePixelRatio);
    if (Math.max(this.#preview.width / width, this.#preview.height / height) >= requiredScale) return [];
    const level = Math.floor(Math.log2(1 / requiredScale));
    const extent = TILE_SIZE * 2 ** level;
    const visibleRegion = viewport.toImage(viewport.bounds);
    const tiles = [];
    for (let y = 0; y < height; y += extent) {
      for (let x = 0; x < width; x += extent) {
        const region = [x, y, Math.min(x + extent, width), Math.min(y + extent, height)];
        if (intersects(region, visibleRegion))
          tiles.push({ region, url: `${this.#url}/tiles/${level}/${x / extent}/${y / extent}` });
      }
    }
    return tiles;
  }

  #getTile(url, onLoad) {
    const bitmap = this.#tiles.get(url);
    if (this.#tiles.delete(url)) this.#tiles.set(url, bitmap);
    else if (this.#requestCount < MAX_TILE_REQUESTS) this.#loadTile(url).then(onLoad);
    return bitmap;
  }

  async #loadTile(url) {
    this.#tiles.set(url, null);
    this.#requestCount++;
    try {
      this.#tiles.set(url, await fetchBitmap(url));
    } catch {
      setTimeout(() => this.#tiles.delete(url), RETRY_MILLISECONDS); // The preview is shown meanwhile.
    }
    this.#requestCount--;
    for (const [oldUrl, bitmap] of [...this.#tiles].slice(0, -MAX_CACHED_TILES)) {
      bitmap?.close();
      this.#tiles.delete(oldUrl);
    }
  }
}
