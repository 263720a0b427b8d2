"""From loops as a user wrote them to the few forms that the rules match."""
