"""The template engine and transformers' Jinja environment, side by side."""

import json
import subprocess
import warnings
from datetime import datetime
from unittest import mock

from jinja2 import TemplateError
from transformers.utils import chat_template_utils

NOW = datetime(2024, 3, 3, 7, 5, 9)


def render_in_transformers(source, cases):
    """The text or the exception for each case."""

    def attempt(variables):
        try:
            with warnings.catch_warnings(action="ignore"):
                return chat_template_utils._compile_jinja_template(source).render(**variables)
        except Exception as error:
            return error

    with mock.patch.object(chat_template_utils, "datetime", mock.Mock(now=lambda: NOW)):
        return [attempt(variables) for variables in cases]


class TemplatePair(subprocess.Popen):
    def __init__(self, build_dir):
        tool = build_dir / "tests" / "render_tool"
        super().__init__([tool], stdin=subprocess.PIPE, stdout=subprocess.PIPE)

    def render(self, source, cases):
        """The engine's {"text"} or {"error"} for each case."""
        timed = [{**case, "template_time": NOW.isoformat()} for case in cases]
        self.stdin.write(json.dumps({"template": source, "cases": timed}).encode() + b"\n")
        self.stdin.flush()
        return json.loads(self.stdout.readline())

    def compare(self, source, cases, may_refuse=False):
        """Insists on the same text, or an error from both. Returns how many cases gave text."""
        rendered = 0
        expected = render_in_transformers(source, cases)
        for case, ours, theirs in zip(cases, self.render(source, cases), expected, strict=True):
            where = f"{source[:300]!r} with {case!r:.600}"
            if may_refuse and "not supported" in ours.get("error", ""):
                continue
            if isinstance(theirs, str):
                assert ours.get("text", ours) == theirs, where
                rendered += 1
                continue
            assert "error" in ours, f"{where} should raise {theirs!r}"
            if type(theirs) is TemplateError:  # From raise_exception.
                assert ours["error"].endswith(str(theirs)), where
        return rendered
