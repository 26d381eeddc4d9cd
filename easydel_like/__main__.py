from easydel_like.cli import main

main()
