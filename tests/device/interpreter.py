"""Makes Triton's interpreter several times faster, without changing what it computes.

It swaps in its own versions of Triton's functions at a launch, and again at every call of a helper
such as `tl.sum`, which takes most of its time. Once for each module in a launch is enough. It also
ignores a launch's `sanitize_overflow=False`, and works out checks that it then throws away.
"""

from dataclasses import replace

from triton.runtime import interpreter


def speed_up(set_attribute=setattr):
    patch, launch = interpreter._patch_lang, interpreter.GridExecutor.__call__
    patched = set()

    def patch_if_new(function):
        if id(function.__globals__) not in patched:
            patched.add(id(function.__globals__))
            return patch(function)

    def launch_afresh(*args, **kwargs):
        patched.clear()
        return launch(*args, **kwargs)

    builder = interpreter.interpreter_builder
    set_attribute(builder, "options", replace(builder.options, sanitize_overflow=False))
    set_attribute(interpreter, "_patch_lang", patch_if_new)
    set_attribute(interpreter.GridExecutor, "__call__", launch_afresh)
