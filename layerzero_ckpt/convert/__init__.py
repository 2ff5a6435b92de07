"""A conversion: from any source, through a mapping, to any target.

conversion    the steps, in order
targets       the formats that can be written, and the options that each takes
completeness  the source must hold the whole model, and one value for each tensor
destination   the output appears only when it is whole
"""
