"""Draws the README's chart from a run of `benchmarks.engine`."""

from html import escape

from benchmarks.report import Report

_OURS, _OTHERS = "#3b5bdb", "#adb5bd"
_BARS = [
    ("diffusers, blocks compiled", "1024x1024 step, divided by compiled diffusers", "diffusers_ms"),
    ("cuBLAS and cuDNN alone, bf16", "1024x1024 step, divided by its floor", "floor_ms"),
    ("inkmill, bf16", "1024x1024 step, divided by its floor", "inkmill_ms"),
    ("cuBLAS and cuDNN alone, fp8", "1024x1024 step in fp8, divided by its floor", "floor_ms"),
    ("inkmill, fp8 (lossy)", "1024x1024 step in fp8, divided by its floor", "inkmill_ms"),
    ("inkmill, rotated int8 (lossy)", "1024x1024 step in int8, divided by its floor", "inkmill_ms"),
]


def draw_chart(report: Report) -> str:
    bars = [(label, report.figures[name][key]) for label, name, key in _BARS if name in report.figures]
    longest, height = max(ms for _, ms in bars), 76 + 30 * len(bars)
    lines = [
        f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 720 {height}" width="720" '
        'font-family="system-ui, sans-serif" font-size="14" fill="#212529">',
        f'<rect width="720" height="{height}" rx="8" fill="#fff"/>',
        '<text x="16" y="28" font-weight="600">A 1024x1024 step of Qwen-Image-2.1 (shorter is better)</text>',
        f'<text x="16" y="48" font-size="12" fill="#666">{escape(report.hardware)}, random weights</text>',
    ]
    for index, (label, ms) in enumerate(bars):
        top, length = 64 + 30 * index, 380 * ms / longest
        lines += [
            f'<text x="246" y="{top + 16}" text-anchor="end">{label}</text>',
            f'<rect x="256" y="{top}" width="{length:.0f}" height="22" rx="3" '
            f'fill="{_OURS if label.startswith("inkmill") else _OTHERS}"/>',
            f'<text x="{264 + length:.0f}" y="{top + 16}">{ms:.1f} ms</text>',
        ]
    return "\n".join([*lines, "</svg>\n"])
