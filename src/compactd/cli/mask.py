"""The `compactd mask` command."""

from compactd.cli.arguments import File, Output, load_conversation
from compactd.cli.console import print_stderr, write_output
from compactd.history.messages import format_json
from compactd.inspector import masking


def mask_file(file: File, output: Output = None) -> None:
    """Print a conversation as JSON with sensitive values masked.

    Masks signatures, encrypted content, base64 payloads and credentials.
    """
    masked, notices = masking.mask_conversation(load_conversation(file, output))
    write_output(format_json(masked), output)
    print_stderr("\n".join(notices))
