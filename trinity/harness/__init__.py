"""What a user deploys: modules, the agent loop and the router."""
