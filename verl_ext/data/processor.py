"""A model's processor, which says how many tokens an image takes, and prepares its pixels for the vision tower."""

import difflib
import inspect
from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import Any

import numpy as np
import PIL.Image

from verl_ext.config.settings import ModelSettings
from verl_ext.core.errors import UserError
from verl_ext.core.hub import from_pretrained
from verl_ext.core.images import BadImage, Image
from verl_ext.core.model_input import ItemSpan, ModelInput
from verl_ext.data.tokenizer import load_tokenizer
from verl_ext.data.vision_families import require_vision_family

_KEY = "data.mm_processor_kwargs"


class Processor:
    """The image half of a model's transformers processor, with the run's options.

    Example:
        processor = Processor(settings)
        prompt = processor.encode(["Look: ", image, "What is it?"], tokenizer.encode)
    """

    def __init__(self, model: ModelSettings) -> None:
        config = require_vision_family(model)
        self.stock = _load(model, config)
        """transformers' processor. It has no parts for video or audio."""
        _require_fitting_tiles(self.stock, config)
        self.mark: str = self.stock.image_token
        """What a chat template writes for an image."""
        self.placeholder_id: int = config.image_token_id
        """The token whose embedding is replaced by one of an image's features."""
        self._placeholder: str = self.stock.tokenizer.convert_ids_to_tokens(self.placeholder_id)
        self.expansion = lru_cache(maxsize=1024)(self._expansion)

    def pixels(self, image: Image) -> dict[str, Any]:
        """Return the tower's inputs for one image, such as `pixel_values`, and its tokens as `input_ids`."""
        return dict(self._process(image.open(), return_tensors="pt"))

    def encode(self, parts: Sequence[str | Image], tokenise: Callable[[str], list[int] | None]) -> ModelInput | None:
        """Tokenise text with images in it, as the stock processor would. Return None if `tokenise` does.

        A placeholder that the text itself spells out stays an ordinary token.
        """
        texts = [part if isinstance(part, str) else self.expansion(part.size) for part in parts]
        if (tokens := tokenise("".join(texts))) is None:
            return None
        places = np.flatnonzero(np.array(tokens) == self.placeholder_id).tolist()
        counts = [text.count(self._placeholder) for text in texts]
        if len(places) != sum(counts):
            raise UserError(f"The tokenizer does not keep {self._placeholder} as one token. Restore the model's own.")
        spans = []
        first = 0  # the number of placeholders before this part
        for part, count in zip(parts, counts, strict=True):
            if isinstance(part, Image):
                spans.append(ItemSpan(places[first], places[first + count - 1] + 1, part.digest))
            first += count
        return ModelInput.of(tokens, spans, {part.digest: part for part in parts if isinstance(part, Image)})

    def length(self, size: tuple[int, int]) -> int:
        """Return how many tokens an image of this size takes."""
        return len(self.stock.tokenizer.encode(self.expansion(size), add_special_tokens=False, verbose=False))

    @property
    def side_step(self) -> int:
        """The side of the square that one token covers, if the processor rounds an image's sides to it, or else 1."""
        images = self.stock.image_processor
        return images.patch_size * images.merge_size if hasattr(images, "merge_size") else 1

    def _expansion(self, size: tuple[int, int]) -> str:
        """Return the text that replaces the mark. It depends on the size alone, so a blank image stands in."""
        processed = self._process(PIL.Image.new("RGB", size, "white"), return_text_replacement_offsets=True)
        [[replaced]] = processed["text_replacement_offsets"]
        if self._placeholder not in replaced["replacement"]:
            raise BadImage(f"at {size[0]} x {size[1]} pixels, the model's processor gives it no tokens. Enlarge it.")
        return replaced["replacement"]

    def _process(self, picture: PIL.Image.Image, **options: Any) -> Any:
        try:
            return self.stock(text=[self.mark], images=[[picture]], add_special_tokens=False, **options)
        except (ValueError, ZeroDivisionError) as error:  # such as Qwen's limit on the ratio of the sides
            raise BadImage(
                f"the model's processor refuses its {picture.width} x {picture.height} pixels ({error!s:.200}). "
                f"Resize it, or change {_KEY}."
            ) from None


def stored_settings(model: ModelSettings) -> list[dict[str, Any]]:
    """Return what the model's files say of its processor and its image processor, for a resume to compare."""
    from transformers import ImageProcessingMixin, ProcessorMixin

    processor = from_pretrained(ProcessorMixin.get_processor_dict, model.path)[0]
    images = from_pretrained(ImageProcessingMixin.get_image_processor_dict, model.path)[0]
    unused = {"processor_class", "image_processor", "video_processor", "feature_extractor", "transformers_version"}
    unused |= {"chat_template"} if model.custom_chat_template is not None else set()
    return [{name: value for name, value in stored.items() if name not in unused} for stored in (processor, images)]


def _load(model: ModelSettings, config: Any) -> Any:
    """Build the processor from its parts, since loading it whole needs torchvision for the part that reads video."""
    from transformers import PROCESSOR_MAPPING
    from transformers.models.auto.image_processing_auto import AutoImageProcessor

    stock_class = PROCESSOR_MAPPING[type(config)]
    if getattr(stock_class, "is_dummy", False):  # what transformers gives for a class that it cannot import
        raise UserError(f"transformers needs torchvision for the processor of {model.path}. Install torchvision.")

    class ImagesOnly(stock_class):  # type: ignore[misc, valid-type]
        def check_argument_for_proper_class(self, name: str, part: Any) -> None:
            """Accept None for the parts that read video and audio."""

    arguments = inspect.signature(ImagesOnly.__init__).parameters.keys() - {"self", "kwargs"}
    parts = dict.fromkeys(ImagesOnly.get_attributes())
    options = model.processor_kwargs
    try:
        stored, _ = from_pretrained(ImagesOnly.get_processor_dict, model.path)
        # Always Pillow: torchvision resizes a little differently, and is on some machines only.
        load_images = AutoImageProcessor.from_pretrained
        known = from_pretrained(load_images, model.path, backend="pil").valid_kwargs.__annotations__.keys()
        _require_known(options, (known | arguments) - parts.keys())
        for_images = {name: value for name, value in options.items() if name in known}
        parts["image_processor"] = from_pretrained(load_images, model.path, backend="pil", **for_images)
    except (OSError, ValueError, ImportError) as error:
        raise UserError(
            f"Cannot load the image processor of {model.path}: {str(error).strip().splitlines()[0]} "
            "Save the processor of the model that it came from in that folder."
        ) from None
    parts["tokenizer"] = load_tokenizer(model)  # a copy of its own, since some processors add tokens to it
    return ImagesOnly(**{name: value for name, value in (stored | options).items() if name in arguments} | parts)


def _require_fitting_tiles(processor: Any, config: Any) -> None:
    """Idefics3's processor is told a tile's size and its number of tokens apart, so the two may disagree."""
    if config.model_type == "idefics3":
        side = processor.image_processor.max_image_size["longest_edge"]
        features = (side // config.vision_config.patch_size // config.scale_factor) ** 2
        if features != processor.image_seq_len:
            raise UserError(
                f"{_KEY}: the vision tower makes {features} features of a tile of {side} pixels, but image_seq_len is "
                f"{processor.image_seq_len}. Set {_KEY}.image_seq_len={features}, or change max_image_size back."
            )


def _require_known(options: dict[str, Any], known: set[str]) -> None:
    """Refuse an option that transformers would ignore."""
    if unknown := sorted(options.keys() - known):
        guess = difflib.get_close_matches(unknown[0], known, n=1)
        fix = f"Did you mean {guess[0]}?" if guess else f"It has {', '.join(sorted(known))}."
        raise UserError(f"{_KEY}.{unknown[0]} would have no effect: this model's processor has no such setting. {fix}")
