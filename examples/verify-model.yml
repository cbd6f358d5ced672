# Keep a checkpoint that will not serve out of a model repository's main branch.
#
# Copy this to .github/workflows/ there, set the repository variable CKPTFIX_REQUIREMENT to ckptfix's wheel or
# git+URL@REVISION, and describe your own deployment below. It needs no GPU. Make the job a required check.
name: Verify the model

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

jobs:
  verify:
    runs-on: ubuntu-latest
    env:
      CKPTFIX_VLLM: "0.36.0"
      CKPTFIX_GPU: h100,b200
    steps:
      - uses: actions/checkout@v4
        with:
          lfs: true
      - uses: actions/setup-python@v5
        with:
          python-version: "3.12"
      # torch's default build brings gigabytes of CUDA, which this runner cannot use.
      - run: pip install torch --index-url https://download.pytorch.org/whl/cpu
      - run: pip install "$REQUIREMENT"
        env:
          REQUIREMENT: ${{ vars.CKPTFIX_REQUIREMENT }}
      # Add --reference with the bf16 model's Hub id to compare the weights too.
      - run: ckptfix verify . --report "$RUNNER_TEMP/report.html" -- --tensor-parallel-size 1
      - uses: actions/upload-artifact@v4
        if: ${{ !cancelled() }}
        with:
          name: report
          path: ${{ runner.temp }}/report.html
