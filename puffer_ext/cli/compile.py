"""`puffer-ext compile`: compile every host kernel now, so that no run has to stop for one."""

from puffer_ext.cli.parser import Parser
from puffer_ext.errors import UsageError
from puffer_ext.tables import say


def main(argv: list[str]) -> int:
    Parser(
        prog="puffer-ext compile",
        description="Compile every host kernel for this CPU model, on all cores. They are cached "
        "in NUMBA_CACHE_DIR if that is set, else beside the package, else in your cache folder.",
    ).parse_args(argv)
    from puffer_ext.codec.runtime import caching, jit
    from puffer_ext.engines import compiling
    from puffer_ext.files.progress import progress

    every, folder = compiling.every_kernel(), caching.folders()[-1]
    if not (missing := [kernel for kernel in every if not kernel.is_cached]):
        say(f"All {len(every)} kernels are compiled for this CPU, {jit.cpu_name()}.")
        return 0
    if not caching.is_writable(folder):
        raise UsageError(f"{folder} cannot be written. Set NUMBA_CACHE_DIR to a folder that can.")
    helpers = compiling.helper_count()
    say(
        f"Compiling {len(missing)} kernels for this CPU, {jit.cpu_name()}, into {folder}",
    )
    with progress("Compiling", len(missing), " kernels") as bar:
        compiling.compile_in_helpers(missing, helpers, bar.update)
        for kernel in missing:
            if not kernel.is_cached:
                kernel.compile(quietly=True)
                bar.update()
            if not kernel.is_cached:
                raise OSError(f"Could not save a kernel in {folder}. Make room there.")
    say("Done. No run on this CPU model has to compile a host kernel.")
    return 0
