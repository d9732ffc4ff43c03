// Receive files that are dropped or pasted on the page.

/** Call `onFiles` with each list of dropped or pasted files, until `signal` aborts. Directories are read recursively. */
export function listenForFiles(onFiles, signal) {
  const setDropping = (isDropping) => document.body.classList.toggle("dropping", isDropping);
  const listeners = {
    dragover(event) {
      if (!event.dataTransfer.types.includes("Files")) return;
      event.preventDefault();
      setDropping(true);
    },
    dragleave: () => setDropping(false),
    async drop(event) {
      setDropping(false);
      const items = [...event.dataTransfer.items].filter(({ kind }) => kind === "file");
      if (!items.length) return;
      event.preventDefault();
      const tasks = items.map((item) => {
        const entry = item.webkitGetAsEntry();
        return entry?.isDirectory ? listFiles(entry) : item.getAsFile();
      });
      onFiles((await Promise.all(tasks)).flat());
    },
    paste({ clipboardData }) {
      if (clipboardData.files.length) onFiles([...clipboardData.files]);
    },
  };
  for (const [type, listener] of Object.entries(listeners)) document.addEventListener(type, listener, { signal });
}

/** List the files below the file system `entry`, by name and without hidden ones. */
async function listFiles(entry) {
  if (entry.isFile) return [await new Promise((resolve, reject) => entry.file(resolve, reject))];
  const reader = entry.createReader();
  const children = [];
  for (let batch; (batch = await new Promise((resolve, reject) => reader.readEntries(resolve, reject))).length;) {
    children.push(...batch.filter(({ name }) => !name.startsWith(".")));
  }
  children.sort((a, b) => a.name.localeCompare(b.name, undefined, { numeric: true }));
  return (await Promise.all(children.map(listFiles))).flat();
}
