"""The test texts. Any change to them changes every fingerprint, and so breaks users' baselines."""

from __future__ import annotations

import random

SAMPLES = {
    "english": "The quick check found 3 slow nodes, and nobody was paged.",
    "code": "def area(r):\n\treturn  3.14 * r ** 2  # x[0] != {y}\n",
    "latin": "Über die Brücke fährt ein naïver señor, déjà vu à Kraków.",
    "greek": "Δίκτυο που λειτουργεί κανονικά σήμερα.",
    "cyrillic": "Проверка узлов прошла успешно.",
    "arabic": "الخادم يعمل بشكل جيد اليوم",
    "devanagari": "सर्वर आज ठीक चल रहा है",
    "chinese": "所有节点都已通过检查。",
    "japanese": "すべてのノードが検査に合格しました。",
    "korean": "모든 노드가 검사를 통과했습니다",
    "emoji": "ready 🚀 ✅ 👍🏽",
}

_PROSE = """
the of and to a in is that it for on with as was by at from this be or an are not which but have
model server request answer memory network cluster engineer morning question language training
river window garden journey kitchen history weather market island letter silver mountain village
runs loads checks writes returns measured waiting finished compared explained carefully quickly
small large quiet bright early distant ordinary unexpected reproducible international throughput
However, Tuesday Lisbon GPU it's don't (see below) 2048 3.14 99% v2.1 x_max, end. why? yes;
"""


def documents(count: int) -> list[str]:
    """Short English-like documents of 8 to 32 words. A longer list starts with a shorter one."""
    words = _PROSE.split()
    # Of the generator's methods, only `random` is promised to stay the same across Pythons.
    draw = random.Random(0).random
    return [
        " ".join([words[int(draw() * len(words))] for _ in range(8 + int(draw() * 25))])
        for _ in range(count)
    ]
