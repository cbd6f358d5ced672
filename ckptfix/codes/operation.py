"""Codes for what stops or qualifies a run of ckptfix itself."""

from ckptfix.codes.entry import Code

OPERATION: tuple[Code, ...] = (
    Code('usage', 'error', 'The command is not used rightly.', '', 'Run the command with --help.'),
    Code('target-unsuitable', 'error', 'This source cannot be written as this target.', '', 'Choose another --to, or leave it out.'),
    Code('lossy-refused', 'error', 'The conversion would guess or lose precision.', '', 'Pass --allow-lossy, or choose an exact target.'),
    Code('smaller-targets', 'info', 'Smaller outputs exist, at some loss of precision.', '', 'Name one with --to.'),
    Code('not-for-vllm', 'warning', 'vLLM does not serve this layout; it is for other engines.', '', 'For vLLM, leave out --to.'),
    Code('scale-per-expert', 'warning', "The experts' global scales differ, so they are written one for each expert where ModelOpt writes a scalar.", 'An engine that expects the scalar fails to load them.', 'For vLLM, use --to nvfp4.'),
    Code('hidden-size-padded', 'warning', 'The hidden size is padded.', 'LoRA adapters and EAGLE drafts made for the original size do not fit.', 'To keep the size, use --to humming.'),
    Code('plugin-needed', 'info', 'The output is served through the ckptfix plugin.', '', 'Install ckptfix beside vLLM, or convert with --no-plugin.'),
    Code('destination-stale', 'error', 'DST holds a conversion that is not current.', '', 'Pass --force to replace it, or choose another DST.'),
    Code('destination-occupied', 'error', 'DST holds files that ckptfix did not write.', '', 'Choose an empty or new folder; ckptfix never deletes what it did not write.'),
    Code('source-changed', 'error', 'The source changed while it was being read.', '', 'Wait until nothing writes to it, then run the command again.'),
    Code('disk-full', 'error', 'There is not enough free space.', '', 'Free some space or choose another DST, then run the command again; it resumes.'),
    Code('io-failed', 'error', 'A file could not be read or written.', '', 'Check the path, its permissions and the disk, then run the command again.'),
    Code('hub-failed', 'error', 'The Hub did not give the checkpoint.', '', 'Check the id, the revision, HF_TOKEN and the network.'),
    Code('extra-missing', 'error', 'An optional package is not installed.', '', 'Install the extra that the message names.'),
    Code('rank-failed', 'error', 'Another rank of the job failed.', 'Nothing was committed.', 'Run the same job again; it resumes from the finished shards.'),
    Code('interrupted', 'error', 'The run was stopped by a signal.', '', 'Run the same command again; a conversion resumes from its finished shards.'),
    Code('internal-error', 'error', 'ckptfix met a bug of its own.', '', 'Report it, with the output of the same command under CKPTFIX_DEBUG=1.'),
)
