"""The HTML reports and the trace. These modules gather plain data, and templates/report draws it."""

from ascforge.codegen.report.pages import format_diff_page, format_report
from ascforge.codegen.report.timeline import format_trace

__all__ = ["format_diff_page", "format_report", "format_trace"]
