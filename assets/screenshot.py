"""Runs the demo on a pseudo-terminal, and draws what its console shows.

screenshot.py ZWERM FOLDER
"""

import fcntl
import os
import pty
import select
import struct
import subprocess
import sys
import termios
import time

import pyte
from PIL import Image, ImageDraw, ImageFont

COLUMNS, ROWS = 96, 26
CELL, MARGIN = (12, 24), 14
PAPER, INK, FAINT = "#14171c", "#d8dee9", "#7b8494"
COLOURS = {
    "cd0000": "#ef6b73",
    "00cd00": "#9ccc80",
    "cdcd00": "#ebcb8b",
    "00cdcd": "#7fcfdf",
    "7f7f7f": FAINT,
}


class Screen(pyte.Screen):
    """pyte has no faint text, so it is kept as italics, which are not used."""

    def select_graphic_rendition(self, *codes: int, **options: bool) -> None:
        renamed = {(2,): (3,), (22,): (22, 23)}.get(codes, codes)
        super().select_graphic_rendition(*renamed, **options)


def draw(screen: pyte.Screen) -> Image.Image:
    size = (screen.columns * CELL[0] + 2 * MARGIN, screen.lines * CELL[1] + 2 * MARGIN)
    picture = Image.new("RGB", size, PAPER)
    pen = ImageDraw.Draw(picture)
    fonts = [
        ImageFont.truetype(f"DejaVuSansMono{face}.ttf", 20) for face in ("", "-Bold")
    ]
    for row in range(screen.lines):
        for column in range(screen.columns):
            cell = screen.buffer[row][column]
            x, y = MARGIN + column * CELL[0], MARGIN + row * CELL[1]
            ink = COLOURS.get(cell.fg, FAINT if cell.italics else INK)
            if cell.reverse:
                pen.rectangle((x, y, x + CELL[0], y + CELL[1]), ink)
            if "\u2800" <= cell.data <= "\u28ff":
                braille(pen, (x, y), ord(cell.data) & 0xFF, ink)
                continue
            pen.text(
                (x, y), cell.data, PAPER if cell.reverse else ink, fonts[cell.bold]
            )
    return picture


def braille(pen: ImageDraw.ImageDraw, at: tuple[int, int], dots: int, ink: str) -> None:
    """The font has none."""
    places = [(0, 0), (0, 1), (0, 2), (1, 0), (1, 1), (1, 2), (0, 3), (1, 3)]
    for bit, (column, row) in enumerate(places):
        x, y = at[0] + 1 + column * CELL[0] // 2, at[1] + 1 + row * CELL[1] // 4
        if dots >> bit & 1:
            pen.ellipse((x, y, x + 3, y + 3), ink)


def watch(
    terminal: int, screen: pyte.Screen, stream: pyte.ByteStream, *words: str
) -> None:
    """Returns when a finished frame has all the words."""
    deadline = time.monotonic() + 60
    while time.monotonic() < deadline:
        if select.select([terminal], [], [], 0.03)[0]:
            stream.feed(os.read(terminal, 65536))
        elif all(word in " ".join("".join(screen.display).split()) for word in words):
            return
    sys.exit(f"error: the console never showed {words}")


def main() -> None:
    terminal, far_end = pty.openpty()
    fcntl.ioctl(far_end, termios.TIOCSWINSZ, struct.pack("4H", ROWS, COLUMNS, 0, 0))
    screen = Screen(COLUMNS, ROWS)
    stream = pyte.ByteStream(screen)
    demo = subprocess.Popen(
        [sys.argv[1], "demo"],
        stdin=far_end,
        stdout=far_end,
        stderr=subprocess.DEVNULL,
        env={**os.environ, "LC_ALL": "C.UTF-8", "NO_COLOR": ""},
        start_new_session=True,
    )
    try:
        watch(terminal, screen, stream, "Press t", "sums")
        os.write(terminal, b"5")
        watch(terminal, screen, stream, "4 members at round 30", "n3 30")
        draw(screen).quantize(64).save(f"{sys.argv[2]}/console.png", optimize=True)
        os.write(terminal, b"6j")
        watch(terminal, screen, stream, "Vertex 1", "Solid")
        draw(screen).quantize(64).save(f"{sys.argv[2]}/graph.png", optimize=True)
        os.write(terminal, b"7")
        watch(terminal, screen, stream, "sums-2", "2 blocks, complete")
        os.write(terminal, b"g\r")
        watch(terminal, screen, stream, "done; n")
        draw(screen).quantize(64).save(f"{sys.argv[2]}/serving.png", optimize=True)
        os.write(terminal, b"8")
        watch(terminal, screen, stream, "sums-shuffled", '{"text":')
        draw(screen).quantize(64).save(f"{sys.argv[2]}/jobs.png", optimize=True)
    finally:
        demo.terminate()
        demo.wait()


if __name__ == "__main__":
    main()
