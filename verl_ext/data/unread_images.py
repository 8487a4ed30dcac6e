"""Signs that a source without a column of images was meant to have one."""

from contextlib import suppress
from typing import Any

from verl_ext.core.images import BadImage
from verl_ext.data.image_cells import Folder
from verl_ext.data.media import IMAGE_FILE_NAME, is_media_name
from verl_ext.data.roles import ColumnRoles
from verl_ext.data.row_images import IMAGE_TAG, entries_of


def sign_of_unread_images(row: dict[str, Any], roles: ColumnRoles, folder: Folder) -> str | None:
    """Return a clause that says what in this row stands for an image, if anything does."""
    for column, cell in row.items():
        name = next(iter(entries_of(cell)), None) if isinstance(cell, str | list) else None
        may_be_image = isinstance(name, str) and (IMAGE_FILE_NAME.search(name) or is_media_name(column))
        if may_be_image and _exists(str(name).strip(), folder):
            return f"'{column}' names an image file, but is not taken for the column of images"
    if IMAGE_TAG in f"{row.get(roles.prompt_column or '')} {roles.settings.prompt_template}":
        return f"the prompt has {IMAGE_TAG}, but no row has an image"
    return None


def _exists(name: str, folder: Folder) -> bool:
    with suppress(BadImage):
        return bool(folder.read(name))
    return False
