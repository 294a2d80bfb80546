from engram_deploy.cli import main

main()
