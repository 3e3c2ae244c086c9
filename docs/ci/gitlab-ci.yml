verify:
  image: python:3.12
  script:
    # A checkout of deploytool, here a folder of your repository.
    - pip install "./tools/deploytool[torch]"
    - deploytool export model.torchscript -o out.onnx --config deploytool.toml
    - >-
      deploytool verify model.torchscript out.onnx --images photos --config deploytool.toml
      --html reports/verify.html --junit reports/verify.xml
  artifacts:
    when: always
    paths: [reports]
    reports:
      junit: reports/verify.xml
