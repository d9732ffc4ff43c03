# For `ray job submit`, from the root of this repository. It uploads devit's code; the nodes need the dependencies,
# which the image of cluster/Dockerfile has. Put no secret here: Ray's dashboard shows a job's environment.
working_dir: .
excludes: ["/*", "!/devit", "!/devit_model", "!/jobs", "!/prototypes"]
env_vars:
  PYTHONUNBUFFERED: "1"
  # AWS_ENDPOINT_URL: https://store.example.com
