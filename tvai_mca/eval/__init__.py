"""Hallucination scores. Scoring captions needs the `inflect` package."""

from tvai_mca.eval.captions import ChairScore, chair
from tvai_mca.eval.questions import PopeScore, pope

__all__ = ["ChairScore", "PopeScore", "chair", "pope"]
