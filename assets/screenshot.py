"""Runs the demo on a pseudo-terminal, and draws what its console shows.

screenshot.py ZWERM FOLDER [VIEW]...

With no view named, it draws those that the documentation shows.
"""

import os
import sys
import time
from pathlib import Path
from signal import SIGCONT, SIGSTOP

import pyte
from PIL import Image, ImageDraw, ImageFont

from harness.terminals import Terminal

COLUMNS, ROWS = 96, 26
ALTERNATE_SCREEN = 1049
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

    def set_mode(self, *modes: int, **options: bool) -> None:
        """Nor has it an alternate screen, which a terminal gives empty."""
        if ALTERNATE_SCREEN in modes:
            self.erase_in_display(2)
        super().set_mode(*modes, **options)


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
            usual = INK if cell.bg == "default" else f"#{cell.fg}"
            ink = COLOURS.get(cell.fg, FAINT if cell.italics else usual)
            if cell.bg != "default":
                pen.rectangle((x, y, x + CELL[0], y + CELL[1]), f"#{cell.bg}")
                ink = usual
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


SHOWN = ["overview", "training", "graph", "serving", "jobs", "heat", "rounds"]
# For a probe to end, for runs to go on without a frozen node, and for notices to go.
SETTLE_SECONDS = {"heat": 8, "overview": 4}
# Each picture, the keys that lead to it from the one before, and words that it has.
TOUR = [
    (None, "5", "4 members at round 15"),
    ("training", "", "4 members at round 30", "n3 30"),
    ("graph", "6j", "Vertex 1", "Solid"),
    (None, "7", "2 blocks, complete"),
    ("serving", "g\r", "done; n"),
    ("jobs", "8", "sums-shuffled", '{"text":'),
    ("stores", "9", "Stores"),
    ("steps", "2", "Steps of"),
    ("time", "0", "Traffic by time"),
    ("rounds", "mjjjh", "Lateness by round"),
    ("heat", "pkll", "n2 to n"),
    ("traffic", "m", "Traffic now"),
    ("nodes", "3", "no GPU"),
    ("log", "4", "probe its links"),
    (None, "1t", "triggered step"),
]


def agent_pid(demo: int, node: str) -> int:
    """Finds that node's agent among the children of the demo's process."""
    lists = Path(f"/proc/{demo}/task").glob("*/children")
    children = (int(pid) for each in lists for pid in each.read_text().split())
    return next(
        pid
        for pid in children
        if f"/{node}" in Path(f"/proc/{pid}/cmdline").read_text()
    )


def main() -> None:
    program, folder, *wanted = sys.argv[1:]

    def take(name: str | None, keys: str, *words: str) -> None:
        terminal.press(keys)
        terminal.shows(*words, limit=600)
        time.sleep(SETTLE_SECONDS.get(name, 0))
        while terminal.text() and not terminal.bytes.endswith(b"\x1b[?25l"):
            time.sleep(0.005)
        if name in (wanted or SHOWN) or (name and wanted == ["all"]):
            picture = draw(terminal.screen).quantize(128)
            picture.save(f"{folder}/{name}.png", optimize=True)

    with Terminal([program, "demo"], (COLUMNS, ROWS), Screen, NO_COLOR="") as terminal:
        terminal.shows("Press t", "sums")
        for stop in TOUR:
            take(*stop)
        agent = agent_pid(terminal.process.pid, "n3")
        os.kill(agent, SIGSTOP)
        try:
            take("overview", "", "its agent is frozen")
            take("finding", "\r", "Evidence")
        finally:
            os.kill(agent, SIGCONT)
        terminal.process.terminate()
        terminal.process.wait()


if __name__ == "__main__":
    main()
