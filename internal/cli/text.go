package cli

import (
	"io"
	"os"
	"strconv"
	"strings"
	"unicode"
	"unicode/utf8"

	"golang.org/x/term"
)

// Text makes s safe to print on one line of a terminal. Control characters,
// marks that reorder text and bytes that are not UTF-8 become Go escapes.
func Text(s string) string {
	var safe strings.Builder
	for len(s) > 0 {
		r, size := utf8.DecodeRuneInString(s)
		if unicode.IsGraphic(r) && (r != utf8.RuneError || size > 1) {
			safe.WriteString(s[:size])
		} else {
			safe.WriteString(strings.Trim(strconv.Quote(s[:size]), `"`))
		}
		s = s[size:]
	}
	return safe.String()
}

// Line returns an error's message as one safe line, even if it joins several.
func Line(err error) string {
	return Text(strings.ReplaceAll(strings.TrimSpace(err.Error()), "\n", "; "))
}

// IsTerminal reports whether w is a terminal, where progress may be drawn.
func IsTerminal(w io.Writer) bool {
	file, ok := w.(*os.File)
	return ok && term.IsTerminal(int(file.Fd()))
}
