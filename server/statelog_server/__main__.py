from statelog_server.cli import main

main()
