from misspec.models.likelihood import between as between
from misspec.models.likelihood import positive as positive
