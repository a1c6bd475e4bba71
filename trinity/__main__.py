from trinity.cli.app import main

main()
