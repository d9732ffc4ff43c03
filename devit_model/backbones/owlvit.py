"""OWL-ViT's image encoder as a pretrained region proposer, which predicts a box and an embedding for each patch."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from devit_model.backends.device import make_constant
from devit_model.backends.onednn import Float32Linear, FrozenLinear
from devit_model.layers.lora import LoraAdapters, apply_lora_linear
from devit_model.layers.transformer import TransformerBlock, patchify
from devit_model.ops.vision import box_convert
from devit_model.state_dicts import StateDict, convert_layer
from devit_model.structures.proposals import Proposals
from devit_model.transforms.preprocessing import CLIP_STATISTICS, normalize_images, resize_images

OWL_IMAGE_SIZE = 768
OWL_WIDTH = 768
EMBEDDING_WIDTH = 512
OBJECT_PROMPTS = ("an object", "a thing", "an animal", "an item")
OWL_PATCH_SIZE = 32
OWL_GRID_SIZE = OWL_IMAGE_SIZE // OWL_PATCH_SIZE
_DEPTH = 12
_BOX_HEAD_DEPTH = 3
_ANCHOR_EPS = 1e-4
_QUICK_GELU_FACTOR = 1.702  # x·σ(1.702x) = silu(1.702x) / 1.702, and both factors are folded into the weights.


class OwlProposer(nn.Module):
    """OWL-ViT B/32 without its text encoder."""

    object_queries: Tensor

    def __init__(self) -> None:
        super().__init__()
        self.embed = FrozenLinear(3 * OWL_PATCH_SIZE**2, OWL_WIDTH, bias=False)
        self.cls_token = nn.Parameter(torch.zeros(OWL_WIDTH))
        self.pos_embed = nn.Parameter(torch.zeros(1 + OWL_GRID_SIZE**2, OWL_WIDTH))
        self.pre_norm = nn.LayerNorm(OWL_WIDTH)
        self.post_norm = nn.LayerNorm(OWL_WIDTH)
        self.merge_norm = nn.LayerNorm(OWL_WIDTH)
        self.blocks = nn.ModuleList(TransformerBlock(OWL_WIDTH, "swish", eps=1e-5) for _ in range(_DEPTH))
        self.heads = OwlHeads()
        # OWL-ViT has no objectness head. Objectness is the maximum logit over the text embeddings of `OBJECT_PROMPTS`.
        self.register_buffer("object_queries", torch.zeros(len(OBJECT_PROMPTS), EMBEDDING_WIDTH))

    def forward(self, images: Sequence[Tensor], resized_images: Tensor, size: int = OWL_IMAGE_SIZE) -> list[Proposals]:
        """Predict one proposal for each patch.

        Args:
            images: The original uint8 images, each [3, height, width].
            resized_images: The backbone's input, shape [batch_size, 3, height, width]. Only its size is used.
            size: The side in pixels to which `images` are resized.

        Returns:
            Each image's proposals, in pixels of `resized_images`.
        """
        height, width = resized_images.shape[-2:]
        bounds = make_constant([width, height] * 2, resized_images.device)
        _, boxes, objectness, embeddings = self.predict_patches(resize_images(images, size, size))
        return make_proposals(boxes, objectness, embeddings, bounds)

    def predict_patches(
        self,
        images: Tensor,
        adapters: Sequence[LoraAdapters | None] | None = None,
        patch_indices: Tensor | None = None,
    ) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        """Run the encoder and the heads.

        Args:
            images: uint8, shape [batch_size, 3, side, side]. The side is a multiple of 32, up to `OWL_IMAGE_SIZE`. A
                smaller image takes the top left corner of the pretrained grid, because the network does not tolerate
                interpolated position embeddings.
            adapters: LoRA adapters: one entry for each block, then one for the heads.
            patch_indices: If given, all other patches are dropped before the first block.

        Returns:
            Tokens [batch_size, patch_count, OWL_WIDTH], boxes normalized to the image [batch_size, patch_count, 4],
            objectness logits [batch_size, patch_count], and embeddings [batch_size, patch_count, EMBEDDING_WIDTH].
        """
        adapters = adapters or [None] * (len(self.blocks) + 1)
        grid_size = images.shape[-1] // OWL_PATCH_SIZE
        grid_fraction = grid_size / OWL_GRID_SIZE
        patch_positions = self.pos_embed[1:].unflatten(0, (OWL_GRID_SIZE, OWL_GRID_SIZE))[:grid_size, :grid_size]
        position_embeddings = torch.cat([self.pos_embed[:1], patch_positions.flatten(0, 1)])
        x = normalize_images(images, CLIP_STATISTICS).to(self.embed.weight.dtype)
        x = self.embed(patchify(x, OWL_PATCH_SIZE)).float()
        x = self.pre_norm(torch.cat([self.cls_token.expand(x.shape[0], 1, -1), x], 1) + position_embeddings)
        patch_corners = (get_patch_centers(x.device, grid_size) + 0.5 / grid_size) * grid_fraction
        if patch_indices is not None:
            x = x[:, F.pad(patch_indices + 1, (1, 0))]  # Token 0 is the class token.
            patch_corners = patch_corners[patch_indices]
        for block, block_adapters in zip(self.blocks, adapters, strict=False):
            x = block(x, block_adapters)
        x = self.post_norm(x)
        tokens = self.merge_norm(x[:, 1:] * x[:, :1])
        boxes, embeddings, logit_shift, logit_scale = self.heads(tokens, patch_corners, adapters[-1])
        objectness = ((embeddings @ self.object_queries.T + logit_shift) * logit_scale).amax(-1)
        return tokens, boxes / grid_fraction, objectness, embeddings


class OwlHeads(nn.Module):
    """The box head and the class head. They stay in float32, because bfloat16 would move boxes by whole pixels."""

    def __init__(self) -> None:
        super().__init__()
        self.box0 = Float32Linear(OWL_WIDTH, OWL_WIDTH)
        self.box1 = Float32Linear(OWL_WIDTH, OWL_WIDTH)
        self.box2 = Float32Linear(OWL_WIDTH, 4)
        self.classes = Float32Linear(OWL_WIDTH, EMBEDDING_WIDTH + 2)

    def forward(self, tokens: Tensor, patch_corners: Tensor, adapters: LoraAdapters | None) -> tuple[Tensor, ...]:
        """Predict a box and an embedding for each token.

        Args:
            tokens: Shape [batch_size, patch_count, OWL_WIDTH].
            patch_corners: The normalized bottom-right corner of each patch, shape [patch_count, 2]. A box is predicted
                as an offset, in logit space, from a patch-sized anchor that is centered there.
            adapters: LoRA adapters for this module.

        Returns:
            Normalized boxes [..., 4], L2-normalized embeddings [..., EMBEDDING_WIDTH], and the shift [..., 1] and the
            scale [..., 1] that convert an embedding's cosine similarity to a logit.
        """
        hidden = apply_lora_linear(self, "box0", tokens, adapters, "gelu")
        hidden = apply_lora_linear(self, "box1", hidden, adapters, "gelu")
        box_offsets = apply_lora_linear(self, "box2", hidden, adapters)
        anchors = F.pad(patch_corners, (0, 2), value=1 / OWL_GRID_SIZE)  # Center x, center y, width, height.
        box_logits = box_offsets + (anchors + _ANCHOR_EPS).log() - (_ANCHOR_EPS - anchors).log1p()
        class_outputs = apply_lora_linear(self, "classes", tokens, adapters)
        embeddings, logit_shift, logit_scale = class_outputs.split([EMBEDDING_WIDTH, 1, 1], -1)
        boxes = box_convert(box_logits.sigmoid(), "cxcywh", "xyxy")
        return boxes, F.normalize(embeddings, dim=-1), logit_shift, F.elu(logit_scale) + 1


def make_proposals(normalized_boxes: Tensor, objectness: Tensor, embeddings: Tensor, bounds: Tensor) -> list[Proposals]:
    """Split the outputs of `OwlProposer.predict_patches` by image.

    Args:
        normalized_boxes: Shape [batch_size, patch_count, 4].
        objectness: Shape [batch_size, patch_count].
        embeddings: Shape [batch_size, patch_count, EMBEDDING_WIDTH].
        bounds: The width, height, width and height of the images in pixels, shape [4] or [batch_size, 1, 4].
    """
    boxes = normalized_boxes.clamp(0, 1) * bounds
    return [Proposals(*tensors) for tensors in zip(boxes, objectness, embeddings, strict=True)]


def get_patch_centers(device: torch.device, grid_size: int = OWL_GRID_SIZE) -> Tensor:
    """Return the normalized x and y [`grid_size`², 2] of every patch's center, in row-major order, on `device`."""
    coordinates = (torch.arange(grid_size, device=device) + 0.5) / grid_size
    return torch.stack(torch.meshgrid(coordinates, coordinates, indexing="xy"), -1).flatten(0, 1)


def convert_transformers_weights(state: StateDict) -> StateDict:
    """Convert `state`, a checkpoint of transformers' `OwlViTForObjectDetection`, to the parameters of `OwlProposer`."""
    vision_model = "owlvit.vision_model"
    converted = {
        "embed.weight": state[f"{vision_model}.embeddings.patch_embedding.weight"].flatten(1),
        "cls_token": state[f"{vision_model}.embeddings.class_embedding"],
        "pos_embed": state[f"{vision_model}.embeddings.position_embedding.weight"],
    }
    converted |= convert_layer(state, "pre_norm", f"{vision_model}.pre_layernorm")
    converted |= convert_layer(state, "post_norm", f"{vision_model}.post_layernorm")
    converted |= convert_layer(state, "merge_norm", "layer_norm")
    converted |= convert_layer(
        state, "heads.classes", "class_head.dense0", "class_head.logit_shift", "class_head.logit_scale"
    )
    for index in range(_BOX_HEAD_DEPTH):
        converted |= convert_layer(state, f"heads.box{index}", f"box_head.dense{index}")
    for index in range(_DEPTH):
        target = f"blocks.{index}"
        source = f"{vision_model}.encoder.layers.{index}"
        converted |= convert_layer(state, f"{target}.norm1", f"{source}.layer_norm1")
        converted |= convert_layer(state, f"{target}.norm2", f"{source}.layer_norm2")
        converted |= convert_layer(state, f"{target}.qkv", *(f"{source}.self_attn.{name}_proj" for name in "qkv"))
        converted |= convert_layer(state, f"{target}.proj", f"{source}.self_attn.out_proj")
        converted |= convert_layer(state, f"{target}.fc1", f"{source}.mlp.fc1", gain=torch.tensor(_QUICK_GELU_FACTOR))
        converted[f"{target}.fc2.weight"] = state[f"{source}.mlp.fc2.weight"] / _QUICK_GELU_FACTOR
        converted[f"{target}.fc2.bias"] = state[f"{source}.mlp.fc2.bias"]
    return converted
