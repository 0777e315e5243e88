"""The images in a folder."""

from pathlib import Path

from engines.core.errors import ModelError

IMAGE_SUFFIXES = (".jpg", ".jpeg", ".png", ".bmp", ".webp", ".tif", ".tiff", ".gif")


def image_files(folder: Path) -> list[Path]:
    """In all its subfolders, less hidden files such as the "._" companions that macOS leaves."""
    if not folder.is_dir():
        raise ModelError(f"{folder} is not a folder. Give a folder of images.")
    files = [
        path
        for path in sorted(folder.rglob("*"))
        if path.suffix.lower() in IMAGE_SUFFIXES
        and path.is_file()
        and not any(part.startswith(".") for part in path.relative_to(folder).parts)
    ]
    if not files:
        raise ModelError(f"{folder} holds no images. Give a folder with JPEG, PNG, WebP, BMP, TIFF or GIF files.")
    return files
