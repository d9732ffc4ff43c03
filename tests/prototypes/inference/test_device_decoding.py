"""JPEG decoding on the model's device. torchvision's CPU decoder stands in for nvJPEG."""

import pytest
import torch
from PIL import ExifTags, Image

from prototypes.images.decoding import ImageError, decode_image
from prototypes.images.jpeg import EncodedJpeg
from prototypes.images.tensors import to_tensor
from prototypes.inference import device_decoding
from prototypes.inference.device_decoding import DeviceDecoder
from tests.tools import encode_test_image, open_sample_image

PHOTOGRAPH = open_sample_image("coffee.png").resize((96, 64))
JPEG = encode_test_image(PHOTOGRAPH, "JPEG")


@pytest.fixture
def decoder():
    decoder = DeviceDecoder(torch.device("cpu"))
    decoder.is_enabled = True
    return decoder


@pytest.mark.parametrize("mode", ["RGB", "L"])
@pytest.mark.parametrize("orientation", range(1, 9))
def test_mixed_batch_gets_the_upright_pixels_of_the_cpu_decoder(decoder, orientation, mode):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = orientation
    data = encode_test_image(PHOTOGRAPH.convert(mode), "JPEG", exif=exif)
    images = [decoder.defer_decoding(data), decode_image(JPEG), decoder.defer_decoding(JPEG)]
    expected = [to_tensor(decode_image(content)) for content in (data, JPEG, JPEG)]
    torch.testing.assert_close(decoder.load_pixels(images), expected, atol=2, rtol=0)
    assert decoder.is_enabled


def test_other_formats_and_truncated_files_are_left_to_the_cpu(decoder):
    assert decoder.defer_decoding(encode_test_image(PHOTOGRAPH, "PNG")) is None
    assert decoder.defer_decoding(JPEG[:-100]) is None


def test_damaged_file_raises_an_image_error_and_keeps_the_decoder(decoder):
    with pytest.raises(ImageError):
        decoder.load_pixels([EncodedJpeg(JPEG[:200], 96, 64)])
    assert decoder.is_enabled


@pytest.mark.parametrize("reason", ["no nvJPEG", "pixels differ"])
def test_faulty_device_decoder_is_replaced_by_the_cpu(decoder, monkeypatch, caplog, reason):
    def decode_with_fault(files, device):
        if reason == "no nvJPEG":
            raise RuntimeError(reason)
        return [torch.zeros(3, 64, 96, dtype=torch.uint8)]

    monkeypatch.setattr(device_decoding, "decode_jpegs", decode_with_fault)
    (pixels,) = decoder.load_pixels([decoder.defer_decoding(JPEG)])
    assert torch.equal(pixels, to_tensor(decode_image(JPEG)))
    assert decoder.defer_decoding(JPEG) is None
    assert reason in caplog.text
