from quantship.cli.main import main

main()
