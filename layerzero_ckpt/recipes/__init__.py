"""What can be said of a recipe, which is a shell script that starts a training program, without running it.

limits      what only a run can tell, and how much work one script may take
expansion   the words that bash makes of variables, quotes and arithmetic
shell       the commands that a script would run
launches    those of them that start training, and the files that they name
other_trainers  the programs that train without Megatron's loop
arguments   from a launch's flags to the program's `args`
gpt_model   the weights that follow from those
exports     whether the model will export
groups      the features that touch a checkpoint
report      all of it for one script or a folder
"""
