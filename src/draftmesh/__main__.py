from draftmesh.cli.main import main

main()
