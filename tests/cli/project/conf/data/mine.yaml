_target_: mine.Data
