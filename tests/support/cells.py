"""Running code in a sandbox."""

import asyncio
import textwrap

from trinity.sandbox.cells import LocalSandbox, SandboxFault


def in_cells(*bodies, seconds=20):
    """Run each body in a new cell of one sandbox. Gives each output, or its fault."""

    async def go():
        sandbox, results = LocalSandbox(seconds), []
        for body in bodies:
            source = f"def run(inputs, carry):\n{textwrap.indent(body, '    ')}"
            async with sandbox.cell() as cell:
                try:
                    results.append((await cell.run(source, {"n": 2}, None))[0])
                except SandboxFault as fault:
                    results.append(fault)
        await sandbox.close()
        return results

    return asyncio.run(go())
