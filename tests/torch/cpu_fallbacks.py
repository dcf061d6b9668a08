LISTED_FOR = "2.16."
ON_THE_CPU = set()
