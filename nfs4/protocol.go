package nfs4

// The numbers are those of RFC 5662.
const (
	program         = 100003
	version         = 4
	minorVersion    = 1
	procNull        = 0
	procCompound    = 1
	callbackProgram = 0x40000000

	maxHandle    = 128
	sessionIDLen = 16
	stateIDLen   = 16
	// changeInfoLen is the size of change_info4, which only caches need.
	changeInfoLen = 20
)

type opcode uint32

const (
	opAccess          opcode = 3
	opClose           opcode = 4
	opCommit          opcode = 5
	opCreate          opcode = 6
	opDelegReturn     opcode = 8
	opGetAttr         opcode = 9
	opGetFH           opcode = 10
	opLink            opcode = 11
	opLookup          opcode = 15
	opOpen            opcode = 18
	opPutFH           opcode = 22
	opPutRootFH       opcode = 24
	opRead            opcode = 25
	opReadDir         opcode = 26
	opReadLink        opcode = 27
	opRemove          opcode = 28
	opRename          opcode = 29
	opRestoreFH       opcode = 31
	opSaveFH          opcode = 32
	opSetAttr         opcode = 34
	opVerify          opcode = 37
	opWrite           opcode = 38
	opBindConn        opcode = 41
	opExchangeID      opcode = 42
	opCreateSession   opcode = 43
	opDestroySession  opcode = 44
	opSequence        opcode = 53
	opDestroyClientID opcode = 57
	opReclaimComplete opcode = 58
	opIllegal         opcode = 10044
)

// stable_how4.
const (
	unstable = 0
	fileSync = 2
)

// handle is a file handle. It is a string so that it compares and never changes.
type handle string

// stateID names an open file to the server. The zero value is the anonymous one.
type stateID [stateIDLen]byte

// currentState stands for the state that the COMPOUND's own OPEN returned.
var currentState = stateID{3: 1}
