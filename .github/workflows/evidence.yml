name: Evidence

# Asks each new release of an engine, and opens a pull request with what changed.
on:
  schedule:
    - cron: "17 5 * * *"
  workflow_dispatch:

permissions:
  contents: write
  pull-requests: write

jobs:
  ask:
    runs-on: ubuntu-latest
    timeout-minutes: 90
    strategy:
      fail-fast: false
      matrix:
        engine: [vllm, sglang]
    env:
      ENGINE: ${{ matrix.engine }}
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      - name: Find a release that has not been asked
        run: |
          release=$(python -m pip index versions "$ENGINE" | sed -n '1s/.*(\(.*\))/\1/p')
          test -n "$release"
          if jq -e --arg release "$release" '.[env.ENGINE] | index($release)' ckptfix/engines/evidence/versions.json; then exit; fi
          if git ls-remote --exit-code origin "evidence/$ENGINE-$release"; then exit; fi
          echo "RELEASE=$release" >> "$GITHUB_ENV"
      - name: Ask it
        if: env.RELEASE
        shell: bash
        run: |
          sudo rm -rf /usr/local/lib/android /usr/share/dotnet
          make --silent evidence | tee "$RUNNER_TEMP/changes.txt"
      - name: Open a pull request
        if: env.RELEASE
        env:
          GH_TOKEN: ${{ github.token }}
        run: |
          git switch --create "evidence/$ENGINE-$RELEASE"
          git -c user.name='github-actions[bot]' -c user.email='41898282+github-actions[bot]@users.noreply.github.com' \
            commit --all --message "Add $ENGINE $RELEASE to the table of evidence"
          git push origin HEAD
          { echo '```'; head -c 60000 "$RUNNER_TEMP/changes.txt"; echo '```'; } | gh pr create --fill --body-file -
      - name: Run the tests against it
        if: env.RELEASE
        run: make "test-$ENGINE" VLLM="$RELEASE" SGLANG="$RELEASE"
