from mpstrain_operator.main import main

main()
