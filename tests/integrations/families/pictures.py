"""A batch with images for any small multimodal model, found by trying the usual input formats."""

import contextlib
import inspect

import torch

from tests.integrations.sharing import padded

# Rows 0, 1 and 3 have one image, and row 2 has the same text after another.
_IMAGE_OF_ROW = [0, 0, 1, 0]
_REPLIES = [[11, 12, 13, 14], [11, 15], [11, 12, 13, 14], [16, 17, 18]]


def image_batch(model):
    """None if the model's own forward takes none of the formats."""
    declared = inspect.signature(model.forward).parameters
    for images in _formats(getattr(model.config, "vision_config", None)):
        if not images.keys() <= declared.keys():
            continue
        with contextlib.suppress(Exception), torch.no_grad():
            inputs = _with_text(model, images)
            if model(**inputs | {"labels": None}, use_cache=False).logits.isfinite().all():
                return inputs
    return None


def _formats(vision):
    generator, rows = torch.Generator().manual_seed(0), len(_IMAGE_OF_ROW)
    side, patch = getattr(vision, "image_size", 16), getattr(vision, "patch_size", 4)
    side, patch = (x[0] if isinstance(x, list | tuple) else x for x in (side, patch))
    if not isinstance(side, int) or not isinstance(patch, int):
        return

    def pixels(*shape):
        return torch.randn(2, *shape, generator=generator)[_IMAGE_OF_ROW]

    sizes, grid = torch.full((rows, 2), side), torch.tensor([[1, 4, 4]] * rows)
    values = 3 * getattr(vision, "temporal_patch_size", 1) * patch**2
    yield {"pixel_values": pixels(16, values).flatten(0, 1), "image_grid_thw": grid}
    yield {"pixel_values": pixels(16, 3, patch, patch).flatten(0, 1), "image_grid_thw": grid}
    for shape in ((3, side, side), (2, 3, side, side)):
        yield {"pixel_values": pixels(*shape)}
        yield {"pixel_values": pixels(*shape), "image_sizes": sizes}
    places = torch.cartesian_prod(torch.arange(6), torch.arange(6)).expand(rows, -1, -1)
    yield {"pixel_values": pixels(36, values), "image_position_ids": places}


def _with_text(model, images):
    owner = model if hasattr(model, "get_image_features") else model.base_model
    features, token = owner.get_image_features(**images).pooler_output, model.config.image_token_id
    count = sum(x.shape[:-1].numel() for x in features) // len(_IMAGE_OF_ROW)
    inputs = padded([([5, 6, *[token] * count, 7, 8], reply) for reply in _REPLIES])
    is_image, declared = inputs["input_ids"] == token, inspect.signature(model.forward).parameters
    if "mm_token_type_ids" in declared:
        inputs["mm_token_type_ids"] = is_image.long()
    elif "token_type_ids" in declared:  # PaliGemma marks the reply, and Gemma 3 the image
        marked = inputs["labels"] != -100 if model.config.model_type == "paligemma" else is_image
        inputs["token_type_ids"] = marked.long()
    return inputs | images
