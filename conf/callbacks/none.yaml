# No callbacks but those that Lightning adds.
{}
