"""Codes for faults in the files themselves."""

from ckptfix.codes.entry import CONVERT, EXPORT_AGAIN, Code

FILES: tuple[Code, ...] = (
    Code('lfs-pointer', 'error', 'The file is a Git LFS pointer, not the data.', 'The engine cannot load it.', 'Fetch it: git lfs pull, or hf download ORG/NAME'),
    Code('shard-invalid', 'error', 'The file is not valid safetensors.', 'The engine cannot load it.', 'Download the file again: hf download ORG/NAME --force-download'),
    Code('shard-truncated', 'error', 'The shard is shorter than its header says.', 'The engine cannot load it.', 'Download or copy the file again: hf download ORG/NAME --force-download'),
    Code('shard-missing', 'error', 'A shard is absent, or is a link to nothing.', 'The engine cannot load its tensors.', 'Download the file: hf download ORG/NAME. Copy a Hub cache snapshot with cp -L.'),
    Code('shard-ignored', 'warning', 'The index does not list this safetensors file.', 'The engine ignores it, and so does ckptfix.', 'Delete the file if it is left from another export.'),
    Code('json-invalid', 'error', 'The file is not a JSON object.', 'The engine cannot load it.', 'Restore the file from the original checkpoint.'),
    Code('limit-exceeded', 'error', 'The checkpoint is past a limit set far above any real model.', '', 'Check that the files are not damaged; docs/formats.md lists the limits.'),
    Code('index-mismatch', 'error', 'The index and the shards disagree.', 'A loader may skip tensors or fail.', CONVERT, 'automatic'),
    Code('index-unsafe', 'error', 'The index names a file that is not beside it.', 'A loader would read outside the checkpoint.', 'Delete the index and run ckptfix convert, which rebuilds it.'),
    Code('tensor-duplicate', 'error', 'One name is stored twice.', 'The engine serves whichever copy it reads last.', CONVERT, 'automatic'),
    Code('tensor-ambiguous', 'error', 'One name is stored twice, and nothing says which copy is right.', 'The engine serves whichever copy it reads last.', 'Remove the stale copy, or restore the index that names the right one.'),
    Code('hash-mismatch', 'error', 'The file is not the one that ckptfix wrote.', 'It would serve wrong numbers, or not load.', 'Copy it again, or run: ckptfix convert SRC DST --force'),
    Code('side-file-changed', 'warning', 'The file differs from the one that ckptfix wrote.', '', 'If the change was not meant, run: ckptfix convert SRC DST --force'),
    Code('manifest-invalid', 'error', 'ckptfix.json cannot be read, so the files cannot be checked against it.', '', 'Upgrade ckptfix if a newer one wrote it; else convert again into a new folder.'),
    Code('side-file-missing', 'warning', 'A tokenizer, chat template or auto_map file is absent.', 'The server may not start, or may not take chat requests.', 'Take it from the original model: ckptfix convert SRC DST --reference REF', 'automatic'),
    Code('stop-token-missing', 'warning', 'The gpt-oss stop token 200012 is not in eos_token_id.', 'Generation runs on after a tool call.', CONVERT, 'automatic'),
)
