name: release gate
on: [push]
jobs:
  verify:
    runs-on: ubuntu-latest
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.12"
      # A checkout of deploytool, here a folder of your repository.
      - run: pip install "./tools/deploytool[torch]"
      - run: deploytool export model.torchscript -o out.onnx --config deploytool.toml
      - run: >-
          deploytool verify model.torchscript out.onnx --images photos --config deploytool.toml
          --html reports/verify.html --junit reports/verify.xml --markdown reports/verify.md
      - if: always()
        run: if [ -f reports/verify.md ]; then cat reports/verify.md >> "$GITHUB_STEP_SUMMARY"; fi
      - if: always()
        uses: actions/upload-artifact@v4
        with:
          name: verify
          path: reports
