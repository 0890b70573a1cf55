from airflow_amr.ui.rendering import with_code


def test_backticks_become_code_and_a_programs_words_stay_text():
    shown = with_code("The mapper `<b>.py` said <script>`x</script>")
    assert shown == "The mapper <code>&lt;b&gt;.py</code> said &lt;script&gt;`x&lt;/script&gt;"
