"""SAM 2.1, which predicts a mask for each box prompt."""

import torch
from safetensors.torch import load_file
from torch import Tensor

from devit_model import pretrained
from devit_model.backends.device import DeviceConfig
from devit_model.ops.boxes import get_box_centers, get_box_sizes
from devit_model.ops.vision import roi_align
from devit_model.transforms.preprocessing import IMAGENET_STATISTICS, normalize_images, resize_image

_INPUT_SIZE = 1024
_MASK_SIZE = 96
# In an image above this size, a box below this fraction of the longer side is segmented in a full-resolution window.
_MIN_WINDOWED_IMAGE_SIZE = 2 * _INPUT_SIZE
_SMALL_BOX_FRACTION = 1 / 64
_WINDOW_STRIDE = _INPUT_SIZE / 2
_CPU_PROMPT_BATCH_SIZE = 4
_GPU_PROMPT_BATCH_SIZE = 64


class Segmenter:
    """The pretrained SAM, on the device of `device_config`."""

    def __init__(self, device_config: DeviceConfig) -> None:
        from transformers import Sam2Config, Sam2Model  # Slow to import.

        self.device_config = device_config
        self.model = Sam2Model(Sam2Config())
        weights = load_file(pretrained.get_weights_file(pretrained.SAM))
        self.model.load_state_dict({key: weights[key] for key in self.model.state_dict()})
        self.model.requires_grad_(False).eval().to(device_config.device)

    def __call__(self, image: Tensor, boxes: Tensor, should_segment: Tensor) -> Tensor:
        """Predict masks.

        Args:
            image: uint8, shape [3, height, width].
            boxes: In pixels of `image`, on the model's device, shape [box_count, 4].
            should_segment: Boolean, shape [box_count]. Where it is false, the mask fills the whole box.

        Returns:
            Foreground probabilities on a grid that spans each box, shape [box_count, 96, 96].
        """
        height, width = image.shape[1:]
        long_side = max(height, width)
        max_small_size = min(_SMALL_BOX_FRACTION * long_side, _WINDOW_STRIDE)
        is_small = (get_box_sizes(boxes).amax(1) < max_small_size) & (long_side > _MIN_WINDOWED_IMAGE_SIZE)
        masks = boxes.new_ones(len(boxes), _MASK_SIZE, _MASK_SIZE)
        is_pending = should_segment.clone()
        while is_pending.any():
            index = int(is_pending.nonzero()[0])
            window = boxes.new_tensor([0, 0, width, height])
            if is_small[index]:  # Windows lie on a grid, so that neighboring boxes share one encoder pass.
                center = get_box_centers(boxes[index, None])[0]
                top_left = ((center / _WINDOW_STRIDE).floor() - 0.5) * _WINDOW_STRIDE
                window = torch.cat([top_left.clamp(min=0), (top_left + _INPUT_SIZE).minimum(window[2:])])
            is_inside = (boxes[:, :2] >= window[:2] - 1).all(1) & (boxes[:, 2:] <= window[2:] + 1).all(1)
            is_selected = is_pending & (is_small == is_small[index]) & is_inside
            is_selected[index] = True
            x0, y0, x1, y1 = window.long().tolist()
            normalized_boxes = (boxes[is_selected] - window[:2].repeat(2)) / get_box_sizes(window[None]).repeat(1, 2)
            masks[is_selected] = self._predict_masks(image[:, y0:y1, x0:x1], normalized_boxes)
            is_pending &= ~is_selected
        return masks

    @torch.no_grad()
    def _predict_masks(self, image: Tensor, normalized_boxes: Tensor) -> Tensor:
        resized_image = resize_image(image.to(normalized_boxes.device), _INPUT_SIZE, _INPUT_SIZE)
        pixels = normalize_images(resized_image[None], IMAGENET_STATISTICS)
        batch_size = _CPU_PROMPT_BATCH_SIZE if normalized_boxes.is_cpu else _GPU_PROMPT_BATCH_SIZE
        masks = []
        with self.device_config.autocast():
            features = self.model.get_image_embeddings(pixels)
            for prompts in normalized_boxes.split(batch_size):
                output = self.model(
                    image_embeddings=features, input_boxes=prompts[None] * _INPUT_SIZE, multimask_output=False
                )
                logits = output.pred_masks[0].float()  # [prompt_count, 1, 256, 256]
                regions = [box[None] * logits.shape[-1] for box in prompts]
                masks.append(roi_align(logits, regions, _MASK_SIZE, aligned=True)[:, 0].sigmoid())
        return torch.cat(masks)
