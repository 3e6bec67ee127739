from tracebench.cli.main import main

main()
