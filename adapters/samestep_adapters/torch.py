ADAPTERS: tuple[()] = ()
