from streamguard.cli.main import main

main()
