"""Reading a video's frames as a player shows them."""

import struct
from collections.abc import Generator
from fractions import Fraction
from pathlib import Path
from typing import Any

from PIL import Image

from mmcdet.data.files.images import UnreadableImage

VIDEO_SUFFIXES = frozenset({
    ".mp4", ".m4v", ".mov", ".3gp", ".3g2", ".mkv", ".webm", ".avi", ".mpg", ".mpeg", ".vob",
    ".mod", ".tod", ".mts", ".m2ts", ".m2t", ".ts", ".wmv", ".asf", ".flv", ".dv", ".mxf", ".ogv",
})  # fmt: skip
# FFmpeg goes by content, and a playlist named .mp4 would make it open other files and addresses.
VIDEO_OPTIONS = {
    "format_whitelist": "mov,matroska,avi,mpeg,mpegts,asf,flv,dv,mxf,ogg",
    "protocol_whitelist": "file",
}
USUAL_FRAME_RATE = Fraction(25)
WIDEST_PIXEL = 4  # a pixel said to be wider, or narrower, by more is taken for square


def read_frames(path: Path) -> Generator[tuple[Image.Image, float, Fraction]]:
    """Each frame, with the seconds since the first and the frame rate."""
    import av

    try:
        with av.open(str(path.absolute()), options=VIDEO_OPTIONS) as video:
            if not video.streams.video:
                raise UnreadableImage(f"{path} holds no video. Replace the file.")
            stream = video.streams.video[0]
            guess = stream.guessed_rate or USUAL_FRAME_RATE
            rate = Fraction(guess.numerator, guess.denominator)
            pixel_width, start = float(stream.sample_aspect_ratio or 1), 0.0
            for number, frame in enumerate(video.decode(stream)):
                if number == 0:  # a camcorder's clock does not start at zero
                    start = frame.time or 0.0
                seconds = float(number / rate) if frame.time is None else frame.time - start
                yield _as_shown(frame, pixel_width), round(seconds, 6), rate
    except av.FFmpegError as error:
        cause = error.strerror
        raise UnreadableImage(f"{path} cannot be read: {cause}. Replace the file.") from error


def _as_shown(frame: Any, pixel_width: float) -> Image.Image:
    picture = frame.to_image()
    if pixel_width != 1 and 1 / WIDEST_PIXEL <= pixel_width <= WIDEST_PIXEL:
        picture = picture.resize((max(round(picture.width * pixel_width), 1), picture.height))
    # Phones store a film on its side or mirrored, with a matrix that puts it right. `rotation`
    # alone would turn a mirrored one upside down.
    if (matrix := frame.side_data.get("DISPLAYMATRIX")) is None:
        return picture
    x_from_x, y_from_x, _, x_from_y, y_from_y, *_ = struct.unpack("9i", bytes(matrix))
    across, down = x_from_x, y_from_y
    if abs(y_from_x) > abs(x_from_x):
        picture, across, down = picture.transpose(Image.Transpose.TRANSPOSE), x_from_y, y_from_x
    if across < 0:
        picture = picture.transpose(Image.Transpose.FLIP_LEFT_RIGHT)
    return picture.transpose(Image.Transpose.FLIP_TOP_BOTTOM) if down < 0 else picture
