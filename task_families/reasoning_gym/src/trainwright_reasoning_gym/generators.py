"""The generators of reasoning-gym 0.1.25. They are listed here because importing the library takes seconds."""

OFFERED = """
ab acre advanced_geometry aiw arc_1d base_conversion basic_arithmetic bf binary_alternation bitwise_arithmetic
caesar_cipher calendar_arithmetic chain_sum circuit_logic coin_flip color_cube_rotation complex_arithmetic
count_bits count_primes course_schedule cryptarithm decimal_arithmetic decimal_chain_sum dice emoji_mystery
family_relationships figlet_font fraction_simplification futoshiki game_of_life gcd group_anagrams jugs kakurasu
knights_knaves largest_island lcm leg_counting letter_counting letter_jumble mahjong_puzzle manipulate_matrix maze
mini_sudoku modulo_grid needle_haystack number_filtering number_format number_sequence number_sorting
palindrome_generation palindrome_partitioning path_star polynomial_equations pool_matrix power_function
prime_factorization products quantum_lock rearc rectangle_count rotate_matrix rotten_oranges self_reference
sentence_reordering shortest_path simple_equations simple_geometry sokoban spell_backward string_manipulation
string_splitting string_synthesis sudoku survo syllogism time_intervals tower_of_hanoi tsumego
word_sequence_reversal word_sorting zebra_puzzles
""".split()  # noqa: SIM905

# These generators are not offered. Each key gives the reason.
WITHHELD = {
    "its scorer gives 1 to any reply": ("game_of_life_halting",),
    "its scorer runs the model's reply as code, outside the sandbox": (
        "binary_matrix",
        "countdown",
        "intermediate_integration",
        "n_queens",
        "polynomial_multiplication",
        "puzzle24",
        "simple_integration",
        "spiral_matrix",
        "string_insertion",
    ),
    "it gives no reference answer that scores 1": (
        "boxnet",
        "graph_color",
        "gsm_symbolic",
        "propositional_logic",
        "rubiks_cube",
        "rush_hour",
    ),
    "its items differ between processes for one seed": (
        "codeio",
        "isomorphic_strings",
        "knight_swap",
        "list_functions",
        "ransom_note",
        "word_ladder",
    ),
    "it draws on other data sets, and has no generator of its own": ("arc_agi", "composite"),
}
