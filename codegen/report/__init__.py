"""The HTML reports and the trace. These modules gather plain data, and templates/report draws it.

A *launch* is one call of a *kernel*, which is one source file. A *step* is an instruction that touches data,
and a *listing* ties the source's lines to its steps and to the model's ops.
"""

from ascforge.codegen.report.pages import format_diff_page, format_report
from ascforge.codegen.report.timeline import format_trace

__all__ = ["format_diff_page", "format_report", "format_trace"]
