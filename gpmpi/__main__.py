from gpmpi.cli.main import main

main()
