"""With `dump_to`, each compile leaves its page among the dumps."""

import dataclasses
import re
from collections.abc import Callable

from thunkwright.compiler.request import Request
from thunkwright.debugging.report.page import Page
from thunkwright.errors import Error
from thunkwright.passes.records import write_dump
from thunkwright.runtime.executable import Executable
from thunkwright.support import provenance

_NOT_RUN = "This page was written by the compile. For times, run `thunkwright explain` on the module's first dump."


def with_page(compile: Callable[[Request], Executable], request: Request) -> Executable:
    """A compile that fails leaves a page too, of the passes that it got through."""
    page, options = Page(provenance.VERSION), request.options

    def write(text: Callable[[], str]) -> None:
        if page.module and re.search(options.dump_modules, page.module.name):
            write_dump(page.module, ["html"], text(), options)

    try:
        executable = compile(Request(request.program, dataclasses.replace(options, **page.watching(options))))
    except Exception as error:
        problem = str(error) if isinstance(error, Error) else repr(error)
        write(lambda: page.html_of_failure(problem))
        raise
    if page.is_complete:  # the interpreter makes no thunks
        write(lambda: page.html(_NOT_RUN))
    return executable
