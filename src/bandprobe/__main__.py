from bandprobe.cli.main import main

main()
