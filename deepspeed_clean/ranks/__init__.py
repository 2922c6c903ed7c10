"""All that involves another rank: agreement, collectives, hosts and process groups. Each wait has a deadline."""
