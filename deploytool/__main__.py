from deploytool.cli.main import main

main()
