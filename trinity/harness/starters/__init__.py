"""Task-agnostic modules. The host reads these files as text; they run only in the sandbox."""
